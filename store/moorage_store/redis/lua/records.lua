-- Returns a cluster's head, and the stored values of some records in place of the log. It runs after common.lua.
-- ARGV: the records' keys. The value of a record that does not exist is empty.
for index, key in ipairs(ARGV) do
  entries[index] = redis.call('HGET', RECORDS, key) or ''
end
return reply('current')
