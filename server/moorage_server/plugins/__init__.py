"""The scheduling rules, one package for each subject. base.py is their interface, and registry.py lists them."""
