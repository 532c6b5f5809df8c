"""The tables, their rows as Python values, and what every change needs: transactions, locks and receipts."""
