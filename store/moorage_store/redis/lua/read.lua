-- Returns a cluster's head and one page of its log. It runs after common.lua.
-- ARGV: the revision and mark after which to read the log, or nothing to get the head alone.
if not ARGV[1] then
  return reply('current')
end
return reply(read_log(tonumber(ARGV[1]), ARGV[2]))
