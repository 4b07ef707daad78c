-- Returns a cluster's head and one page of its log. It runs after common.lua.
-- ARGV: the revision and mark after which to read the log, or nothing to get the head alone. A third is a limit on the
-- page's bytes. Past it, the status is 'stopped', and the page is empty.
if not ARGV[1] then
  return reply('current')
end
local max_bytes = tonumber(ARGV[3])
local status = read_log(tonumber(ARGV[1]), ARGV[2], max_bytes and function(_, _, _, bytes) return bytes > max_bytes end)
if status == 'stopped' then
  entries = {}
end
return reply(status)
