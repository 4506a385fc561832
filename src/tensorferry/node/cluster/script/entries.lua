-- Each key's entry: its version, its facts, and the nodes that hold it.
-- A plain value's *keepers* may not evict it. They come first, and all but the first have a +.
local SORTED, SHORT, DRAINING = P .. 'sorted', P .. 'short', P .. 'draining'

local function is_under(prefix, key) return string.sub(key, 1, #prefix) == prefix end
local function is_sorted(key) return is_under('.weights/', key) end
local function copies_of(facts) return tonumber(string.match(facts, '%*(%d+)$') or 1) end

local function read(key)
  local entry = call('HGET', ENTRIES, key)
  if entry then return string.match(entry, '(%S+) (%S+ %S+) (.*)') end
end

local function save(key, version, facts, holders)
  call('HSET', ENTRIES, key, version .. ' ' .. facts .. ' ' .. holders)
end

local function remove(key, facts)
  call('HDEL', ENTRIES, key)
  if is_sorted(key) then call('ZREM', SORTED, key) end
  if copies_of(facts) > 1 then call('ZREM', SHORT, key) end
end

local function without(holders, node)
  return (string.gsub(holders, node .. ',', ''))
end

-- A plain value's keepers as a list, and its other holders as text. `except` is left out of both.
local function split(holders, except)
  local keepers, others, is_first, is_keeper = {}, '', true, false
  for mark, node in string.gmatch(holders, '(%+?)(%x+),') do
    if not (is_first or mark == '+') then
      if node ~= except then others = others .. node .. ',' end
    elseif node == except then
      is_keeper = true
    else
      table.insert(keepers, node)
    end
    is_first = false
  end
  return keepers, others, is_keeper
end

-- Tells the holders that this version is out of date, except for `caller`, which knows.
local function invalidate(key, version, holders, caller)
  for node in nodes(holders) do
    call('SREM', P .. 'held:' .. node, key)
    if node ~= caller then notify(node, key, version) end
  end
end

local draining, liveness = nil, {}
local function drainers()
  if not draining then
    draining = {}
    for _, node in ipairs(call('SMEMBERS', DRAINING)) do draining[node] = true end
  end
  return draining
end

-- Those that count as copies, since they are alive and are not draining; and the rest.
local function sort_keepers(keepers)
  local sound, rest = {}, {}
  for _, node in ipairs(keepers) do
    if liveness[node] == nil then liveness[node] = is_alive(node) end
    table.insert(liveness[node] and not drainers()[node] and sound or rest, node)
  end
  return sound, rest
end

-- Saves a plain value's entry, and returns whether it is short of copies. Once it is not, keepers
-- that are dead or draining give it up. A queue's values stay with their queue.
local function keep(key, version, facts, keepers, others)
  local wanted, is_short = copies_of(facts), false
  if wanted > 1 or #keepers > 1 or (drainers()[keepers[1]] and not is_under('.queue/', key)) then
    local sound, rest = sort_keepers(keepers)
    is_short = #sound < wanted
    if is_short then
      call('ZADD', SHORT, 'NX', 0, key)
    else
      call('ZREM', SHORT, key)
      invalidate(key, version, table.concat(rest, ','))
      keepers = sound
    end
  end
  save(key, version, facts, table.concat(keepers, ',+') .. ',' .. others)
  return is_short
end

-- A value keeps its version when it moves, so a server that has lost writes may name the wrong
-- keepers. One that loses its last is an *orphan*: absent, but not deleted, whatever a floor says.
local highest_floor
local function floor_of_any()
  if not highest_floor then
    highest_floor = 0
    for _, tick in ipairs(call('HVALS', FLOORS)) do highest_floor = math.max(highest_floor, 2 * tick) end
  end
  return highest_floor
end

local function drop_floor(node)
  if call('HDEL', FLOORS, node) == 1 and call('HLEN', FLOORS) == 0 then call('DEL', ORPHANS) end
end

local has_orphans
local function orphan_version(key)
  if has_orphans == nil then has_orphans = call('HLEN', ORPHANS) > 0 end
  return has_orphans and call('HGET', ORPHANS, key)
end

local function replace(key, version, facts, keepers)
  local old, _, holders = read(key)
  if old then invalidate(key, old, holders, me) elseif orphan_version(key) then call('HDEL', ORPHANS, key) end
  if version % 2 == 0 then
    keep(key, version, facts, keepers, '')
  else
    save(key, version, facts, me .. ',')
  end
  if is_sorted(key) then call('ZADD', SORTED, 0, key) end
  for _, node in ipairs(keepers) do call('SADD', P .. 'held:' .. node, key) end
  local watchers = call('SMEMBERS', P .. 'watchers:' .. key)
  for _, node in ipairs(watchers) do notify(node, key, 0) end
  if #watchers > 0 then call('DEL', P .. 'watchers:' .. key) end
end

local function release(key, node)
  call('SREM', P .. 'held:' .. node, key)
  local version, facts, holders = read(key)
  if not (version and string.find(holders, node, 1, true)) then return end
  if version % 2 == 1 then
    local others = without(holders, node)
    if others == '' then remove(key, facts) else save(key, version, facts, others) end
    return
  end
  local keepers, others = split(holders, node)
  if #keepers > 0 then return keep(key, version, facts, keepers, others) end
  remove(key, facts)
  invalidate(key, version, others)
  if tonumber(version) < floor_of_any() then call('HSET', ORPHANS, key, version) end
end

-- Returns the first of the versions, which rise by 2. They follow the clock, so that they go on
-- rising on an empty server. The receipt is for a node that never hears this answer.
-- Each stage is a node that has the bytes too, its epoch then, and its name for them. If one may
-- have let them go, this returns 0.
function operations.write(keys, sizes, expires, cache, slot, name, stages)
  local keepers = {me}
  for i, stage in ipairs(stages) do
    local node, at, staged = unpack(stage)
    if call('HGET', EPOCHS, node) ~= at or call('HEXISTS', P .. 'outcomes:' .. node, staged) == 1 then
      return 0
    end
    keepers[i + 1] = node
  end
  local tick = math.max(microseconds, tonumber(call('GET', CLOCK) or 0))
  call('SET', CLOCK, digits(tick + #keys))
  local first = 2 * tick + (cache and 1 or 0)
  for i, key in ipairs(keys) do
    replace(key, digits(first + 2 * (i - 1)), digits(sizes[i]) .. ' ' .. expires, keepers)
  end
  call('HSET', P .. 'receipts:' .. me, slot, name .. ' ' .. digits(first))
  for _, stage in ipairs(stages) do
    call('HSET', P .. 'outcomes:' .. stage[1], stage[3], stage[3] .. ' ' .. digits(first))
  end
  return first
end

-- For a node that has staged a write: its first version, or 0 if it never will have one, or -1 if
-- it yet may. That is while its writer's epoch lasts, unless this node gives up.
function operations.outcome(staged, writer, at, gives_up)
  local outcomes = P .. 'outcomes:' .. me
  local found = call('HGET', outcomes, staged)
  if found then
    call('HDEL', outcomes, staged)
    return tonumber(string.match(found, '%d+$'))
  end
  if call('HGET', EPOCHS, writer) ~= at then return 0 end
  if is_alive(writer) and not gives_up then return -1 end
  call('HSET', outcomes, staged, staged .. ' 0')
  return 0
end

-- Returns the lowest version that a later write can have, and the entries that it deleted.
-- With a version other than '', only that one counts.
function operations.delete(keys, only)
  local deleted = {}
  for _, key in ipairs(keys) do
    local version, facts, holders = read(key)
    if version and (only == '' or only == version) then
      remove(key, facts)
      invalidate(key, version, holders, me)
      table.insert(deleted, version .. ' ' .. facts .. ' ' .. holders)
    elseif only == '' and orphan_version(key) then
      call('HDEL', ORPHANS, key)
    end
  end
  return {2 * (call('GET', CLOCK) or 0), deleted, describe(deleted)}
end

function operations.scan(cursor, pattern)
  local page = call('HSCAN', ENTRIES, cursor, 'MATCH', pattern, 'COUNT', 4 * STEP)
  local keys, entries = {}, {}
  for i = 1, #page[2] / 2 do keys[i], entries[i] = page[2][2 * i - 1], page[2][2 * i] end
  return {page[1], keys, entries, describe(entries)}
end

-- As `scan`, for a prefix whose keys are sorted. The cursor is the last key of the page before.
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

-- A keeper that is yet to announce may turn out not to have the value.
local function count_settled(keepers)
  local count, run = 0, string.match(call('INFO', 'server'), 'run_id:(%x+)')
  for _, node in ipairs(keepers) do
    if call('HGET', SETTLED, node) == run then count = count + 1 end
  end
  return count
end

-- Whether this node may go on holding the current version. A keeper too many may not.
local function add_holder(key, version, facts, holders, own)
  if version % 2 == 1 then
    save(key, version, facts, without(holders, me) .. me .. ',')
    return true
  end
  local keepers, others, was_keeper = split(holders, me)
  if own then
    local sound, wanted = was_keeper and {} or sort_keepers(keepers), copies_of(facts)
    if #sound >= wanted and count_settled(sound) >= wanted then return false end
    table.insert(keepers, me)
    if not was_keeper then call('ZREM', SHORT, key) end -- Another may then claim it at once.
  elseif #keepers == 0 then
    return false
  else
    others = others .. me .. ','
  end
  keep(key, version, facts, keepers, others)
  return true
end

-- Records that this node has these values, and returns the places of those that are out of date.
-- Each is a key, version, facts, whether this node keeps it as a plain value, and whether
-- it is announced: that is, entered unless the directory has a newer one.
function operations.hold(values)
  renew()
  stay_awaited()
  local stale, newest = {}, 0
  for i, value in ipairs(values) do
    local key, version, facts, own, announced = unpack(value)
    local current, known, holders = read(key)
    if current == version then
      call('SADD', P .. 'held:' .. me, key)
      if not add_holder(key, version, known, holders, own) then table.insert(stale, i - 1) end
    elseif own and orphan_version(key) == version
      or announced and tonumber(version) > tonumber(current or 0) then
      replace(key, version, facts, {me})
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
