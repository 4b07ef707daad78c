-- Redis does not roll a script back, so everything that can fail comes before the first write.
local terms, reads, bumps, body = cmsgpack.unpack(ARGV[1]), ARGV[2], ARGV[3], ARGV[4]
local base, base_mark, own_mark, exclusive, not_before, not_after, writer, turn_length, log_age, log_bytes, resent =
  unpack(terms, 1, 11)

-- unpack fails near 8,000 values. The number is even, so that no pair is split.
local CHUNK = 4000

local function save_head()
  redis.call('SET', HEAD,
    cmsgpack.pack(FORMAT, revision, mark, count, span_revision, span_time, span_bytes, turn, turn_start, turn_end))
end

local function call_in_chunks(command, arguments)
  local total = 0
  for first = 1, #arguments, CHUNK do
    total = total + redis.call(command, RECORDS, unpack(arguments, first, math.min(first + CHUNK - 1, #arguments)))
  end
  return total
end

local guards, overtaken, earlier
local function inspect(at, entry_mark, bumped)
  if starts_with(entry_mark, own_mark) then
    earlier = { at, entry_mark }
    return true
  end
  overtaken = overtaken or exclusive
  if overtaken then
    return false
  end
  if not guards then
    guards = {}
    for guard in string.gmatch(reads, '[^\n]*\n') do
      guards[guard] = true
    end
  end
  for guard in string.gmatch(bumped, '[^\n]*\n') do
    if guards[guard] then
      overtaken = true
      break
    end
  end
  return false
end

local status = follow(base, base_mark, inspect)
if earlier then
  -- WAIT covers only what its own connection wrote, so write something that comes after the commit.
  save_head()
  return { 'committed', now, earlier[1], earlier[2], count, entries }
elseif status == 'diverged' or status == 'trimmed' then
  return reply(status)
end

local must_wait = turn ~= writer and turn_start <= now and now < turn_end
local obstacle
if status == 'more' or overtaken then
  obstacle = 'guard'
elseif not_after and now >= not_after then
  obstacle = 'late'
elseif not_before and now < not_before then
  obstacle = 'early'
elseif must_wait and not resent then
  -- A resend does not wait: its first copy may still be on the way, and could land after the refusal.
  obstacle = 'turn'
end
if obstacle then
  if writer ~= '' and head and not must_wait then
    turn, turn_start, turn_end = writer, now, now + turn_length
    save_head()
  end
  return reply(obstacle)
end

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
mark = base == revision and own_mark or own_mark .. string.sub(redis.sha1hex(previous), 1, 16)
revision = revision + 1

-- First, because this is the one write whose key has not been checked.
redis.call('XADD', LOG, stream_id(revision), 'mark', mark, 'previous', previous, 'bumps', bumps, 'body', body)
if not head then
  -- Redis drops an empty hash, and a slot that is moving serves a script only if all its keys exist.
  redis.call('HSET', RECORDS, '\n', '')
end
count = count + call_in_chunks('HSET', written) - call_in_chunks('HDEL', deleted)
if span_bytes >= log_bytes or now - span_time >= log_age then
  redis.call('XTRIM', LOG, 'MINID', stream_id(span_revision))
  span_revision, span_time, span_bytes = revision, now, 0
end
span_bytes = span_bytes + 2 * #mark + #bumps + #body
turn, turn_start, turn_end = '', 0, 0
save_head()
return reply('committed')
