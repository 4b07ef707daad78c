"""Which nodes to add. A numeric model proposes a cheap mix, and the real rules decide every placement."""
