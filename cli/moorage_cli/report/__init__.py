"""The pictures of a cluster: its GPUs as physical units, and the HTML page that maps them."""
