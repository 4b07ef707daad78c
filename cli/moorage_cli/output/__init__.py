"""What the commands print.

- `screen` prints lines, tables, JSON and progress bars. `text` formats single values.
- `decisions` shows where pods were placed, and `refusals` shows why a pod does not fit.
- `top` draws the screen of `moorage top`, and `keyboard` reads its keys.
"""
