-- ARGV: a revision and its mark. WAIT covers only what its own connection wrote, so write something that comes after.
local status = follow(tonumber(ARGV[1]), ARGV[2], function() return true end)
if head then
  redis.call('SET', HEAD, head)
end
return reply(status)
