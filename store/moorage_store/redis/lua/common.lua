-- The start of every script. FORMAT is defined above it.
-- A reply is {status, now, revision, mark, record count, {mark, body, mark, body, ...}}.
local HEAD, RECORDS, LOG = KEYS[1], KEYS[2], KEYS[3]
local PAGE_ENTRIES, PAGE_BYTES = 1000, 4 * 2 ^ 20

local clock = redis.call('TIME')
local now = clock[1] * 1000000 + clock[2]

-- The log grows in spans. When one is old or large enough, everything before it is dropped.
local revision, mark, count = 0, '\n', 0
local span_revision, span_time, span_bytes = 1, 0, 0
local turn, turn_start, turn_end = '', 0, 0

local head = redis.call('GET', HEAD)
if head then
  local _, format = cmsgpack.unpack_one(head)
  if format ~= FORMAT then
    return { 'format', tonumber(format) or 0 }
  end
  _, revision, mark, count, span_revision, span_time, span_bytes, turn, turn_start, turn_end = cmsgpack.unpack(head)
  -- The hash has one field besides the records.
  if redis.call('HLEN', RECORDS) ~= count + 1 then
    return { 'damaged' }
  end
elseif redis.call('EXISTS', RECORDS, LOG) > 0 then
  return { 'damaged' }
end

local entries = {}

local function reply(status)
  return { status, now, revision, mark, count, entries }
end

local function starts_with(text, prefix)
  return string.sub(text, 1, #prefix) == prefix
end

-- Lua's own conversion keeps only 14 digits.
local function stream_id(number)
  return string.format('%d-0', number)
end

-- Collects one page of the log after a position, stopping before an entry for which `stop` is true.
-- Entries are fetched one by one because any of them may be huge.
local function follow(base, base_mark, stop)
  if base < 0 or base > revision or (base == revision and not starts_with(mark, base_mark)) then
    return 'diverged'
  end
  local bytes = 0
  for at = base + 1, revision do
    if at - base > PAGE_ENTRIES or bytes > PAGE_BYTES then
      return 'more'
    end
    local id = stream_id(at)
    local found = redis.call('XRANGE', LOG, id, id)[1]
    if not found then
      return 'trimmed'
    end
    local fields = found[2]
    local entry_mark, previous, bumps, body = fields[2], fields[4], fields[6], fields[8]
    if at == base + 1 and not starts_with(previous, base_mark) then
      return 'diverged'
    end
    if stop and stop(at, entry_mark, bumps) then
      return 'stopped'
    end
    entries[#entries + 1] = entry_mark
    entries[#entries + 1] = body
    bytes = bytes + #bumps + #body
  end
  return 'current'
end
