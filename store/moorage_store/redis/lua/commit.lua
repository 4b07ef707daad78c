-- Applies one commit if its conditions hold. `Commit` in contract.py describes them. It runs after common.lua.
-- Redis does not roll a script back, so everything that can fail comes before the first write.
--
-- A rejected commit's status is 'guard' (a conflict key changed), 'early' or 'late' (the clock), or 'turn' (another
-- writer has priority). In `reads` and `write_set`, each conflict key ends with a newline. A rejection ends with
-- the keys in `reads` that were changed, if all of them are known.
local parameters, reads, write_set, body = cmsgpack.unpack(ARGV[1]), ARGV[2], ARGV[3], ARGV[4]
local base, base_mark, own_mark, exclusive, not_before, not_after,
  own_ticket, priority_length, log_age, log_bytes, resent, tolerates_urgent, ignores_renewals = unpack(parameters, 1, 13)

local URGENT, RENEWAL = '!urgent\n', '!urgent\n!renewal\n'
local urgent = starts_with(write_set, URGENT)

-- `unpack` fails near 8,000 values. The chunk size is even, so that a key is never separated from its value.
local CHUNK = 4000

local function call_in_chunks(command, arguments)
  local total = 0
  for first = 1, #arguments, CHUNK do
    total = total + redis.call(command, RECORDS, unpack(arguments, first, math.min(first + CHUNK - 1, #arguments)))
  end
  return total
end

local other_has_priority = other_has_priority_than(own_ticket)
-- A resend ignores priority, because its first copy may still be in transit and be applied after this rejection.
local must_wait = other_has_priority and not (urgent or resent)

-- Looks at each commit that the writer missed, for an earlier copy of this commit and for conflicts with it.
local read_set, changed, missed_any, earlier_copy = nil, {}, false, nil
local function inspect(entry_revision, entry_mark, entry_write_set)
  if starts_with(entry_mark, own_mark) then
    earlier_copy = { entry_revision, entry_mark }
    return true
  end
  missed_any = missed_any or (exclusive and not (tolerates_urgent and starts_with(entry_write_set, URGENT)))
  if missed_any or must_wait or (ignores_renewals and starts_with(entry_write_set, RENEWAL)) then
    return false
  end
  if not read_set then
    read_set = {}
    for conflict_key in string.gmatch(reads, '([^\n]*)\n') do
      read_set[conflict_key] = true
    end
  end
  for conflict_key in string.gmatch(entry_write_set, '([^\n]*)\n') do
    if read_set[conflict_key] then
      read_set[conflict_key] = nil
      changed[#changed + 1] = conflict_key
    end
  end
  return false
end

local status = read_log(base, base_mark, inspect)
if earlier_copy then
  -- The commit was already applied. The caller's WAIT covers only this connection's writes, so write something.
  save_head()
  return { 'committed', now, earlier_copy[1], earlier_copy[2], record_count, entries }
elseif status == 'diverged' or status == 'trimmed' then
  return reply(status)
elseif must_wait then
  entries = {}
  return reply('turn')
end

local keys_unknown = status == 'more' or missed_any
local conflict_reason
if keys_unknown or #changed > 0 then
  conflict_reason = 'guard'
elseif not_after and now >= not_after then
  conflict_reason = 'late'
elseif not_before and now < not_before then
  conflict_reason = 'early'
end
if conflict_reason then
  -- Give this writer priority for its next attempt, if it asked and no other writer has it.
  if own_ticket ~= '' and head and not other_has_priority then
    priority_ticket, priority_start, priority_end = own_ticket, now, now + priority_length
    save_head()
  end
  local rejection = reply(conflict_reason)
  if not keys_unknown then
    rejection[#rejection + 1] = changed
  end
  return rejection
end

-- Check permissions now, since being denied between two writes would leave half a commit.
if not (redis.acl_check_cmd('HSET', RECORDS, '', '') and redis.acl_check_cmd('HDEL', RECORDS, '')
    and redis.acl_check_cmd('XTRIM', LOG, 'MINID', '0') and redis.acl_check_cmd('SET', HEAD, '')) then
  return redis.error_reply('NOPERM this user needs HSET, HDEL, XADD, XTRIM and SET on the keys moorage:*')
end

local writes = cmsgpack.unpack(body)
local keys, values = writes[1], writes[2]
local version = struct.pack('>I8', revision + 1)
local written, deleted, length = {}, {}, 0
for index = 1, #keys do
  local value = values[index]
  if value then
    written[length + 1] = keys[index]
    written[length + 2] = version .. value
    length = length + 2
  else
    deleted[#deleted + 1] = keys[index]
  end
end

local previous = mark
mark = own_mark
if base ~= revision then
  -- Other commits came in between, so add the lineage. See `Position.lineage` in contract.py.
  mark = own_mark .. string.sub(redis.sha1hex(previous), 1, 16)
end
revision = revision + 1

-- This write comes first, because it is the only one that has not been checked and could still fail.
-- The field 'bumps' holds the write set. Its name is part of the stored format.
redis.call('XADD', LOG, stream_id(revision), 'mark', mark, 'previous', previous, 'bumps', write_set, 'body', body)
if not head then
  -- Redis deletes an empty hash, and a migrating slot runs a script only if all its keys exist. So add a placeholder.
  redis.call('HSET', RECORDS, '\n', '')
end
record_count = record_count + call_in_chunks('HSET', written) - call_in_chunks('HDEL', deleted)
if span_bytes >= log_bytes or now - span_time >= log_age then
  redis.call('XTRIM', LOG, 'MINID', stream_id(span_revision))
  span_revision, span_time, span_bytes = revision, now, 0
end
span_bytes = span_bytes + 2 * #mark + #write_set + #body
if not other_has_priority then
  priority_ticket, priority_start, priority_end = '', 0, 0
end
save_head()
return reply('committed')
