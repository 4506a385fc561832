-- Every operation on the directory, each of them atomic. docs/formats.md describes the data.
-- The arguments are an operation, the calling node, its epoch, and a msgpack array.
local operation, me, epoch = ARGV[1], ARGV[2], ARGV[3]
local call, P = redis.call, 'tensorferry:1:'
local ENTRIES, LEASES, EPOCHS = P .. 'entries', P .. 'leases', P .. 'sessions'
local ADDRESSES, SETTLED, REPLICATION = P .. 'addresses', P .. 'settled', P .. 'replication'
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
  if promoted or unwatched then call('DEL', EPOCHS, SETTLED) end
  call('DEL', REPLICATION) -- So that a full server allows the SET.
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

local QUEUES, USAGE = P .. 'queues', P .. 'figures'
local CLOCK, JOINS, AWAITED = P .. 'clock', P .. 'joins', P .. 'awaited'
local SORTED, SORTED_PREFIX = P .. 'sorted', '.weights/'

local function is_sorted(key) return string.sub(key, 1, #SORTED_PREFIX) == SORTED_PREFIX end

-- A key's version, its size and expiry, and the nodes that hold it. The first has a plain value.
local function read(key)
  local entry = call('HGET', ENTRIES, key)
  if entry then return string.match(entry, '(%S+) (%S+ %S+) (.*)') end
end

local function save(key, version, facts, holders)
  call('HSET', ENTRIES, key, version .. ' ' .. facts .. ' ' .. holders)
end

local function remove(key)
  call('HDEL', ENTRIES, key)
  if is_sorted(key) then call('ZREM', SORTED, key) end
end

local function without(holders, node)
  return (string.gsub(holders, node .. ',', ''))
end

-- Notices go out at the end, one for each node. Version 0 means that a watched key was set.
local notices = {}
local function notify(node, key, version)
  notices[node] = notices[node] or {}
  table.insert(notices[node], {key, tonumber(version)})
end

-- Tells the holders that this version is out of date, except for `caller`, which knows.
local function invalidate(key, version, holders, caller)
  for node in nodes(holders) do
    call('SREM', P .. 'held:' .. node, key)
    if node ~= caller then notify(node, key, version) end
  end
end

local function replace(key, version, facts)
  local old, _, holders = read(key)
  if old then invalidate(key, old, holders, me) end
  save(key, version, facts, me .. ',')
  if is_sorted(key) then call('ZADD', SORTED, 0, key) end
  call('SADD', P .. 'held:' .. me, key)
  local watchers = call('SMEMBERS', P .. 'watchers:' .. key)
  for _, node in ipairs(watchers) do notify(node, key, 0) end
  if #watchers > 0 then call('DEL', P .. 'watchers:' .. key) end
end

local function release(key, node)
  call('SREM', P .. 'held:' .. node, key)
  local version, facts, holders = read(key)
  local place = version and string.find(holders, node, 1, true)
  if not place then return end
  local others = without(holders, node)
  if others == '' or (place == 1 and version % 2 == 0) then
    remove(key)
    invalidate(key, version, others)
  else
    save(key, version, facts, others)
  end
end

-- A full server lets a script go on once it has deleted something, so leases outlast that.
local function renew()
  call('ZREM', LEASES, me)
  call('ZADD', LEASES, digits(now + LEASE_MS), me)
end

-- The others go on waiting for a node while it tells what it holds.
local function stay_awaited()
  if call('SISMEMBER', AWAITED, me) == 1 then call('PEXPIRE', AWAITED, LEASE_MS) end
end

local function release_queues(node, kept)
  local homes = call('HGETALL', QUEUES)
  for i = 1, #homes, 2 do
    if homes[i + 1] == node and not kept[homes[i]] then call('HDEL', QUEUES, homes[i]) end
  end
end

-- A lock is a set of holders, each after its node's id. Those of a dead node do not count.
local function is_locked(set)
  while true do
    local holder = call('SRANDMEMBER', set)
    if not holder then return false end
    if is_alive(string.sub(holder, 1, ID_DIGITS)) then return true end
    call('SREM', set, holder)
  end
end

-- Returns the places of the first `limit` names that were free.
local function lock(holder, names, shared, limit)
  local places, sets = {}, {}
  for i, name in ipairs(names) do
    if #places == limit then break end
    local alone, sharers = P .. 'lock:' .. name, P .. 'shared:' .. name
    if not is_locked(alone) and (shared or not is_locked(sharers)) then
      table.insert(places, i - 1)
      table.insert(sets, shared and sharers or alone)
      call('SADD', sets[#sets], me .. holder)
    end
  end
  if #sets > 0 then call('HSET', P .. 'locks:' .. me, holder, cmsgpack.pack(sets)) end
  return places
end

local function unlock(node, holders)
  for _, holder in ipairs(holders or call('HKEYS', P .. 'locks:' .. node)) do
    local sets = call('HGET', P .. 'locks:' .. node, holder)
    for _, set in ipairs(sets and cmsgpack.unpack(sets) or {}) do call('SREM', set, node .. holder) end
    call('HDEL', P .. 'locks:' .. node, holder)
  end
  return 0
end

-- A step of forgetting a node. Should it return, it counts as new, and announces what it holds.
local function forget(node)
  call('HDEL', SETTLED, node)
  call('HDEL', EPOCHS, node)
  local keys = call('SRANDMEMBER', P .. 'held:' .. node, STEP)
  for _, key in ipairs(keys) do release(key, node) end
  if #keys == STEP then return end
  release_queues(node, {})
  unlock(node)
  call('ZREM', LEASES, node)
  call('HDEL', ADDRESSES, node)
  call('HDEL', USAGE, node)
  call('DEL', P .. 'receipts:' .. node)
end

local operations = {lock = lock}

function operations.unlock(holder) return unlock(me, {holder}) end

-- A new epoch, after which the last one's operations that are still on their way fail.
-- `run` is the server's run_id: what it kept from before a restart may be out of date.
function operations.join(address, run, others, locks)
  local last = call('HGET', EPOCHS, me)
  local is_other = last and string.sub(last, 1, 16) ~= string.sub(epoch, 1, 16)
  if is_other and is_alive(me) and call('PUBLISH', P .. last, '') > 0 then return {'taken', {}} end
  renew()
  call('HSET', EPOCHS, me, epoch)
  call('HSET', ADDRESSES, me, address)
  call('INCR', JOINS)
  unlock(me)
  for _, held in ipairs(locks) do lock(unpack(held)) end
  local receipts = call('HVALS', P .. 'receipts:' .. me)
  if call('HGET', SETTLED, me) == run then return {'known', receipts} end
  for _, node in ipairs(others) do
    if call('HGET', SETTLED, node) ~= run then call('SADD', AWAITED, node) end
  end
  call('PEXPIRE', AWAITED, LEASE_MS)
  return {'new', receipts}
end

-- Ends a join. Returns how many other nodes are yet to announce what they hold.
function operations.settle(run, queues)
  renew()
  local kept = {}
  for _, name in ipairs(queues) do
    kept[name] = true
    call('HSETNX', QUEUES, name, me)
  end
  release_queues(me, kept)
  call('HSET', SETTLED, me, run)
  call('SREM', AWAITED, me)
  return call('SCARD', AWAITED)
end

-- Returns a tag of the membership, and the live nodes if that differs from the caller's.
function operations.beat(usage, tag)
  if call('PUBLISH', P .. epoch, '') == 0 then error('it no longer sends notices to this node') end
  renew()
  call('HSET', USAGE, me, usage)
  local gone = call('ZRANGEBYSCORE', LEASES, '-inf', digits(now - FORGET_MS), 'LIMIT', 0, 1)[1]
  if gone then forget(gone) end
  local since = '(' .. digits(now)
  local new = (call('GET', JOINS) or '') .. ' ' .. call('ZCOUNT', LEASES, since, '+inf')
  return {new, new == tag and {} or call('ZRANGEBYSCORE', LEASES, since, '+inf')}
end

function operations.leave(for_good)
  call('HDEL', EPOCHS, me)
  call('ZADD', LEASES, for_good and 0 or digits(now), me)
  if for_good then forget(me) end
  return 0
end

function operations.members()
  local found = {}
  for i, node in ipairs(call('ZRANGE', LEASES, 0, -1)) do
    local address, usage = call('HGET', ADDRESSES, node), call('HGET', USAGE, node)
    found[i] = {node, address or '', is_alive(node) and 1 or 0, usage or '0 0 0'}
  end
  return found
end

-- Returns the first of the versions, which rise by 2. They follow the clock, so that they go on
-- rising on an empty server. The receipt is for a node that never hears this answer.
function operations.write(keys, sizes, expires, cache, slot, name)
  local tick = math.max(microseconds, tonumber(call('GET', CLOCK) or 0))
  call('SET', CLOCK, digits(tick + #keys))
  local first = 2 * tick + (cache and 1 or 0)
  for i, key in ipairs(keys) do
    replace(key, digits(first + 2 * (i - 1)), digits(sizes[i]) .. ' ' .. expires)
  end
  call('HSET', P .. 'receipts:' .. me, slot, name .. ' ' .. digits(first))
  return first
end

-- Returns the entries that it deleted. With a version other than '', only that one counts.
function operations.delete(keys, only)
  local deleted = {}
  for _, key in ipairs(keys) do
    local version, facts, holders = read(key)
    if version and (only == '' or only == version) then
      remove(key)
      invalidate(key, version, holders, me)
      table.insert(deleted, version .. ' ' .. facts .. ' ' .. holders)
    end
  end
  return {deleted, describe(deleted)}
end

function operations.scan(cursor, pattern)
  local page = call('HSCAN', ENTRIES, cursor, 'MATCH', pattern, 'COUNT', 4 * STEP)
  local keys, entries = {}, {}
  for i = 1, #page[2] / 2 do keys[i], entries[i] = page[2][2 * i - 1], page[2][2 * i] end
  return {page[1], keys, entries, describe(entries)}
end

-- As `scan`, for a prefix within SORTED_PREFIX. The cursor is the last key of the page before.
function operations.range(cursor, prefix)
  local from = cursor == '0' and '[' .. prefix or '(' .. cursor
  local keys = call('ZRANGEBYLEX', SORTED, from, '(' .. prefix .. '\255', 'LIMIT', 0, 4 * STEP)
  return {keys[4 * STEP] or '0', keys, unpack(look(keys))}
end

-- Asks for a notice when the key is next set. Returns as `look` does.
function operations.watch(key)
  renew()
  call('SADD', P .. 'watchers:' .. key, me)
  call('PEXPIRE', P .. 'watchers:' .. key, WATCH_MS)
  return look({key})
end

-- Records that this node has these values, and returns the places of those that are out of date.
-- Each is a key, version, size and expiry, whether it is this node's own plain value, and whether
-- it is announced: that is, entered unless the directory has a newer one.
function operations.hold(values)
  renew()
  stay_awaited()
  local stale, newest = {}, 0
  for i, value in ipairs(values) do
    local key, version, facts, own, announced = unpack(value)
    local current, _, holders = read(key)
    if current == version then
      holders = without(holders, me)
      save(key, version, facts, own and me .. ',' .. holders or holders .. me .. ',')
      call('SADD', P .. 'held:' .. me, key)
    elseif announced and tonumber(version) > tonumber(current or 0) then
      replace(key, version, facts)
      newest = math.max(newest, math.floor(version / 2) + 1)
    else
      table.insert(stale, i - 1)
    end
  end
  if newest > 0 then
    call('SET', CLOCK, digits(math.max(newest, tonumber(call('GET', CLOCK) or 0))))
    call('PEXPIRE', AWAITED, LEASE_MS)
  end
  return stale
end

function operations.held(cursor)
  renew()
  stay_awaited()
  return call('SSCAN', P .. 'held:' .. me, cursor, 'COUNT', STEP)
end

function operations.release(keys)
  for _, key in ipairs(keys) do release(key, me) end
  return 0
end

-- The node on which a queue lives, which with `claim` is this one if none has it.
function operations.home(name, claim)
  if claim and call('HEXISTS', QUEUES, name) == 0 then call('HSET', QUEUES, name, me) end
  local node = call('HGET', QUEUES, name)
  return node and describe({'0 0 0 ' .. node .. ','}) or {}
end

function operations.vacate(name)
  if call('HGET', QUEUES, name) == me then call('HDEL', QUEUES, name) end
  return 0
end

local result = operations[operation](unpack(arguments))
for node, changes in pairs(notices) do
  local channel = call('HGET', EPOCHS, node)
  if channel then call('PUBLISH', P .. channel, cmsgpack.pack(changes)) end
end
return cmsgpack.pack(result)
