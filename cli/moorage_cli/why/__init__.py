"""The work behind `moorage why`: finding the pods that it is asked about, and asking the server about them."""
