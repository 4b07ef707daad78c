"""Places a gang that has subgroups with rules of their own, or that wants the fewest domains of a topology.

Nodes are first chosen by counting how many members each has room for. Counting may overlook a rule but never invents
one, so no real placement beats the best counted one. If the plugins accept that one, it is proven best.

- `chooser`: the entry point. It tries the steps below in turn, and ends with the backtracking search if it must.
- `parts`: groups the members that counting cannot tell apart, so that 256 equal slices are one problem.
- `fewest`: the fewest domains for one such part, by dynamic programming.
- `room`: what each node has room for while a plan is made.
- `sequential`: places the parts one after another. `least_cost` shows whether that was best.
- `known_places`: sends nominated members and replacements back where they belong.
- `integer_program`: places all parts at once, when one after another was not provably best.
- `ranks`: reorders interchangeable members, so that consecutive ranks fill one domain before the next.
- `carry_out`: lets the plugins place each member where it was planned.
- `closest`: finds what to say about the members that got no place.
"""
