-- The start of the directory's script, whose files directory.py joins. Each operation is atomic.
-- docs/formats.md describes the data.
-- The arguments are an operation, the calling node, its epoch, and a msgpack array.
local operation, me, epoch = ARGV[1], ARGV[2], ARGV[3]
local call, P = redis.call, 'tensorferry:1:'
local ENTRIES, LEASES, EPOCHS = P .. 'entries', P .. 'leases', P .. 'sessions'
local ADDRESSES, SETTLED, REPLICATION = P .. 'addresses', P .. 'settled', P .. 'replication'
local CLOCK, FLOORS, ORPHANS = P .. 'clock', P .. 'floors', P .. 'orphans'
local LEASE_MS, WATCH_MS, FORGET_MS = 5000, 15000, 86400000
local STEP, ID_DIGITS = 1000, 16

local time = call('TIME')
local microseconds = time[1] * 1000000 + time[2]
local now = math.floor(microseconds / 1000)

local function digits(number) return string.format('%.0f', number) end
local function nodes(holders) return string.gmatch(holders, '%x+') end
local function is_alive(node) return tonumber(call('ZSCORE', LEASES, node) or 0) > now end

-- Each of these nodes' address, and 1 if it is alive.
local function describe(entries)
  local seen, found = {}, {}
  for _, entry in ipairs(entries) do
    local comma = string.find(entry, ',', 1, true)
    local holders = comma and string.sub(entry, comma - ID_DIGITS)
    if holders and not seen[holders] then
      seen[holders] = true
      for node in nodes(holders) do
        if not seen[node] then
          seen[node] = true
          table.insert(found, {node, call('HGET', ADDRESSES, node) or '', is_alive(node) and 1 or 0})
        end
      end
    end
  end
  return found
end

local function look(keys)
  local entries = {}
  for start = 1, #keys, STEP do
    local some = call('HMGET', ENTRIES, unpack(keys, start, math.min(start + STEP - 1, #keys)))
    for i = 1, #some do entries[start + i - 1] = some[i] or '' end
  end
  return {entries, describe(entries)}
end

-- A server that has been a replica may have lost writes, though it kept its run_id and its
-- connections. Each promotion gives it a new replication ID, and then all nodes must announce again.
local function check_history(replication)
  local at = string.find(replication, 'master_replid:', 1, true)
  local id = string.match(replication, '^master_replid:(%x+)', at) or ''
  local last = call('GET', REPLICATION)
  if id == last then return end
  -- The ID also changes when a first replica comes, and repl-backlog-ttl after the last has gone.
  -- Those clear the second ID, which a promotion sets. So a clear one rules out a promotion only if
  -- some node has been here lately.
  local promoted = string.find(replication, 'master_replid2:0*[1-9a-f]')
  local unwatched = last and call('ZCOUNT', LEASES, '(' .. digits(now), '+inf') == 0
  call('DEL', REPLICATION) -- So that a full server allows the writes.
  if promoted or unwatched then
    -- It has seen every version below its clock. So if one is absent, that has been deleted.
    local clock = call('GET', CLOCK) or '0'
    for _, node in ipairs(call('HKEYS', SETTLED)) do call('HSETNX', FLOORS, node, clock) end
    call('DEL', EPOCHS, SETTLED)
  end
  call('SET', REPLICATION, id)
end

local replication = call('INFO', 'replication')
if string.find(replication, 'role:slave', 1, true) then
  return redis.error_reply('ERR it is a replica, and a directory must be the primary')
end
check_history(replication)
if operation ~= 'join' and call('HGET', EPOCHS, me) ~= epoch then
  return redis.error_reply('ERR it no longer knows this node')
end
local arguments = cmsgpack.unpack(ARGV[4])

-- Every read needs `look`, so it runs first: defining the other operations takes longer than it.
if operation == 'look' then return cmsgpack.pack(look(arguments[1])) end

local operations = {}

-- Notices go out at the end, one for each node. Version 0 means that a watched key was set.
local notices = {}
local function notify(node, key, version)
  notices[node] = notices[node] or {}
  table.insert(notices[node], {key, tonumber(version)})
end

-- A full server lets a script go on once it has deleted something, so leases outlast that.
local function renew()
  call('ZREM', LEASES, me)
  call('ZADD', LEASES, digits(now + LEASE_MS), me)
end

local AWAITED = P .. 'awaited'

-- The others go on waiting for a node while it tells what it holds.
local function stay_awaited()
  if call('SISMEMBER', AWAITED, me) == 1 then call('PEXPIRE', AWAITED, LEASE_MS) end
end
