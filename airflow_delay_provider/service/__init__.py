"""What the operators, the trigger, the keeper, the monitor and the three interfaces share."""
