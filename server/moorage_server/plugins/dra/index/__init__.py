"""The indexes of devices and claims."""
