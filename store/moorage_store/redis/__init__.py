"""The Redis back end of the store. `store` implements the Store interface with the Lua scripts in lua/."""
