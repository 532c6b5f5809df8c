"""``fires_at``: when a delay will really go, after holds, its window and the turns ahead in its throttle.

``reading.Forecast`` is the one way in. It reads the ledger, and ``simulation`` plays the future out.
"""
