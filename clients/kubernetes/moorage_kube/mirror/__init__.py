"""`moorage sync`: copies a live cluster into Moorage and keeps the copy current."""
