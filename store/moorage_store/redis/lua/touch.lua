-- Checks that a position is still in the history, and rewrites the head unchanged. It runs after common.lua.
-- Redis's WAIT covers only the writes of its own connection. After this write, it covers every earlier commit too.
-- ARGV: the position's revision and mark.
local status = read_log(tonumber(ARGV[1]), ARGV[2], function() return true end)
if head then
  redis.call('SET', HEAD, head)
end
return reply(status)
