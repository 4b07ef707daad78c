-- The start of every script: it reads and checks one cluster's head, and defines how to read its log.
-- The Python code defines FORMAT above it.
--
-- HEAD is a string with the newest position, RECORDS is a hash of the records, and LOG is a stream of recent commits.
-- A "mark" is a commit's identity, a newline, and sometimes a hash of the previous mark. It tells apart two commits
-- that got the same revision because Redis lost one of them in a restart or a failover.
-- A reply is {status, now, revision, mark, record count, {mark, body, mark, body, ...}}.
local HEAD, RECORDS, LOG = KEYS[1], KEYS[2], KEYS[3]
local PAGE_ENTRIES, PAGE_BYTES = 1000, 4 * 2 ^ 20

local clock = redis.call('TIME')
local now = clock[1] * 1000000 + clock[2]

local revision, mark, record_count = 0, '\n', 0
-- The log is trimmed in spans of consecutive commits. When the current span is old or large enough, everything before
-- it is dropped and a new span starts.
local span_revision, span_time, span_bytes = 1, 0, 0
-- The writer that has priority, if any. Commits from other writers are rejected between these two times.
local priority_ticket, priority_start, priority_end = '', 0, 0

local head = redis.call('GET', HEAD)
if head then
  local _, format = cmsgpack.unpack_one(head)
  if format ~= FORMAT then
    return { 'format', tonumber(format) or 0 }
  end
  _, revision, mark, record_count, span_revision, span_time, span_bytes,
    priority_ticket, priority_start, priority_end = cmsgpack.unpack(head)
  -- The hash has one placeholder field besides the records. Any other size means that data was lost.
  if redis.call('HLEN', RECORDS) ~= record_count + 1 then
    return { 'damaged' }
  end
elseif redis.call('EXISTS', RECORDS, LOG) > 0 then
  return { 'damaged' }
end

local entries = {}

local function reply(status)
  return { status, now, revision, mark, record_count, entries }
end

local function save_head()
  redis.call('SET', HEAD, cmsgpack.pack(
    FORMAT, revision, mark, record_count, span_revision, span_time, span_bytes,
    priority_ticket, priority_start, priority_end))
end

local function other_has_priority_than(ticket)
  return priority_ticket ~= ticket and priority_start <= now and now < priority_end
end

local function starts_with(text, prefix)
  return string.sub(text, 1, #prefix) == prefix
end

-- Lua's own conversion of a number to a string keeps only 14 digits.
local function stream_id(number)
  return string.format('%d-0', number)
end

-- Collects into `entries` one page of the log after a position. Entries are fetched one by one, because any of them
-- may be huge. Returns one of:
--   current   it reached the head
--   more      the page is full
--   stopped   `stop` returned true for an entry, which is not collected. It is also given the page's size with it.
--   trimmed   the log does not go back that far
--   diverged  the position is not part of this history
local function read_log(base, base_mark, stop)
  if base < 0 or base > revision or (base == revision and not starts_with(mark, base_mark)) then
    return 'diverged'
  end
  local bytes = 0
  for entry_revision = base + 1, revision do
    if entry_revision - base > PAGE_ENTRIES or bytes > PAGE_BYTES then
      return 'more'
    end
    local id = stream_id(entry_revision)
    local found = redis.call('XRANGE', LOG, id, id)[1]
    if not found then
      return 'trimmed'
    end
    local fields = found[2]
    local entry_mark, previous, write_set, body = fields[2], fields[4], fields[6], fields[8]
    if entry_revision == base + 1 and not starts_with(previous, base_mark) then
      return 'diverged'
    end
    if stop and stop(entry_revision, entry_mark, write_set, bytes + #write_set + #body) then
      return 'stopped'
    end
    entries[#entries + 1] = entry_mark
    entries[#entries + 1] = body
    -- The commit's note is at the end of its write set, after a NUL.
    entries[#entries + 1] = string.sub(write_set, string.find(write_set, '\0', 1, true) or #write_set + 1)
    bytes = bytes + #write_set + #body
  end
  return 'current'
end
