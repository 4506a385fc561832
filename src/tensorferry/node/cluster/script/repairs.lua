-- Finds the values that are short of copies, and deals them to nodes that can make one.
-- In SHORT, a key's score is the time until which a node has claimed it.
local AUDITS, AUDITED = P .. 'audits', P .. 'audited'
local CLAIM_MS, CANDIDATES = 10000, 256

-- Every key of this node is to be looked at, since its copies no longer count.
local function audit(node) call('HSET', AUDITS, node, '0') end

local function audit_the_dead()
  local since = '(' .. (call('GET', AUDITED) or '0')
  for _, node in ipairs(call('ZRANGEBYSCORE', LEASES, since, digits(now))) do audit(node) end
  call('SET', AUDITED, digits(now))
end

-- The keepers and the size of a value that is short of copies.
local function assess(key)
  local version, facts, holders = read(key)
  if not version or version % 2 == 1 then return end
  local keepers, others = split(holders)
  if keep(key, version, facts, keepers, others) then
    return keepers, tonumber(string.match(facts, '^%d+'))
  end
end

-- Returns whether there is more to do.
local function audit_some()
  local node = call('HKEYS', AUDITS)[1]
  if not node then return false end
  local page = call('SSCAN', P .. 'held:' .. node, call('HGET', AUDITS, node), 'COUNT', STEP)
  for _, key in ipairs(page[2]) do assess(key) end
  if page[1] == '0' then call('HDEL', AUDITS, node) else call('HSET', AUDITS, node, page[1]) end
  return true
end

-- Claims values of about `nbytes` in all, within `room`. Returns whether to ask again at once,
-- whether a keeper of theirs is draining, their keys, and as `look` does.
function operations.repairs(nbytes, room)
  renew()
  local more, is_moving, keys = audit_some(), 0, {}
  local skip = microseconds % math.max(1, call('ZCOUNT', SHORT, 0, digits(now)) - CANDIDATES + 1)
  for _, key in ipairs(call('ZRANGEBYSCORE', SHORT, 0, digits(now), 'LIMIT', skip, CANDIDATES)) do
    local keepers, size = assess(key)
    local is_held, is_ours, has_drainer = false, drainers()[me], false
    for _, node in ipairs(keepers or {}) do
      is_held, is_ours = is_held or liveness[node], is_ours or node == me
      has_drainer = has_drainer or drainers()[node]
    end
    if not keepers then
      more = call('ZREM', SHORT, key) > 0 or more
    elseif not is_held then
      call('ZADD', SHORT, digits(now + LEASE_MS), key) -- Out of the way, until a keeper returns.
    elseif not is_ours and nbytes > 0 and size <= room then
      call('ZADD', SHORT, digits(now + CLAIM_MS), key)
      table.insert(keys, key)
      nbytes, room, is_moving = nbytes - size, room - size, has_drainer and 1 or is_moving
    end
  end
  return {(more or #keys > 0) and 1 or 0, is_moving, keys, unpack(look(keys))}
end

function operations.drain(is_on)
  if call(is_on and 'SADD' or 'SREM', DRAINING, me) == 1 and is_on then audit(me) end
  return 0
end
