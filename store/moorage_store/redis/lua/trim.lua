-- Drops all but the newest commits of the log, to make room in a full Redis. It runs after common.lua.
-- ARGV: how many commits and how many bytes to keep, and a revision after which all are kept, or -1.
local max_entries, bytes_left, needed_after = tonumber(ARGV[1]), tonumber(ARGV[2]), tonumber(ARGV[3])
local oldest_kept = revision + 1
while revision + 1 - oldest_kept < max_entries do
  local id = stream_id(oldest_kept - 1)
  local found = redis.call('XRANGE', LOG, id, id)[1]
  if not found then
    return reply('current')
  end
  local fields = found[2]
  bytes_left = bytes_left - #fields[6] - #fields[8]
  if bytes_left < 0 then
    break
  end
  oldest_kept = oldest_kept - 1
end
if needed_after >= 0 then
  oldest_kept = math.min(oldest_kept, needed_after + 1)
end
redis.call('XTRIM', LOG, 'MINID', stream_id(oldest_kept))
return reply('current')
