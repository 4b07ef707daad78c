-- ARGV: a revision and its mark, or nothing for the head alone.
if not ARGV[1] then
  return reply('current')
end
return reply(follow(tonumber(ARGV[1]), ARGV[2]))
