-- Gives a ticket priority, unless another has it. `Store.take_priority` in contract.py describes this.
-- It runs after common.lua. ARGV: the ticket, and for how many microseconds.
local ticket, length = ARGV[1], tonumber(ARGV[2])
if other_has_priority_than(ticket) then
  return reply('turn')
end
if head and (length > 0 or priority_ticket == ticket) then
  priority_ticket, priority_start, priority_end = ticket, now, now + length
  save_head()
end
return reply('current')
