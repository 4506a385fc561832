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

operations.lock = lock

function operations.unlock(holder) return unlock(me, {holder}) end
