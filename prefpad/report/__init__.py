"""What `prefpad inspect` and `prefpad score` find and show.

`survey` makes a `DataReport` in one pass over the data. `sections` puts it into words, for `terminal` and `page` alike.
The modules named for scores do the same with a `Scoreboard`.
"""
