"""A worker's replica of one cluster: its records, and the columns and indexes derived from them."""
