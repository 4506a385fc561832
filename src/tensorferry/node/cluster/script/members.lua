-- The nodes: how they join, stay and leave, and which of them has each queue.
local QUEUES, USAGE, JOINS, FORGOTTEN = P .. 'queues', P .. 'figures', P .. 'joins', P .. 'forgotten'

local function release_queues(node, kept)
  local homes = call('HGETALL', QUEUES)
  for i = 1, #homes, 2 do
    if homes[i + 1] == node and not kept[homes[i]] then call('HDEL', QUEUES, homes[i]) end
  end
end

-- A step of forgetting a node. Should it return, it counts as new, and announces what it holds.
-- Returns true after the last step.
local function forget(node)
  call('HDEL', SETTLED, node)
  drop_floor(node)
  call('HDEL', EPOCHS, node)
  local keys = call('SRANDMEMBER', P .. 'held:' .. node, STEP)
  for _, key in ipairs(keys) do release(key, node) end
  if #keys == STEP then return end
  release_queues(node, {})
  unlock(node)
  call('ZREM', LEASES, node)
  call('HDEL', ADDRESSES, node)
  call('HDEL', USAGE, node)
  call('SREM', DRAINING, node)
  call('DEL', P .. 'receipts:' .. node, P .. 'outcomes:' .. node)
  return true
end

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
  for _, held in ipairs(locks or {}) do lock(unpack(held)) end
  local receipts = call('HVALS', P .. 'receipts:' .. me)
  for _, each in ipairs(call('HVALS', P .. 'outcomes:' .. me)) do table.insert(receipts, each) end
  if call('HGET', SETTLED, me) == run then return {'known', receipts} end
  for _, node in ipairs(others) do
    if call('HGET', SETTLED, node) ~= run then call('SADD', AWAITED, node) end
  end
  call('PEXPIRE', AWAITED, LEASE_MS)
  return {'new', receipts}
end

-- For a new node: the version below which absent values were deleted, and 1 if an operator has
-- given its copies up.
function operations.floor()
  return {2 * tonumber(call('HGET', FLOORS, me) or 0), call('SISMEMBER', FORGOTTEN, me)}
end

-- Ends a join. Returns how many other nodes are yet to announce what they hold.
function operations.settle(run, queues, is_joining)
  renew()
  if is_joining then call('DEL', P .. 'outcomes:' .. me) end
  local kept = {}
  for _, name in ipairs(queues) do
    kept[name] = true
    call('HSETNX', QUEUES, name, me)
  end
  release_queues(me, kept)
  call('HSET', SETTLED, me, run)
  drop_floor(me)
  call('SREM', FORGOTTEN, me)
  call('SREM', AWAITED, me)
  return call('SCARD', AWAITED)
end

-- Returns a tag of the membership, and the live nodes if that differs from the caller's. Then how many
-- values are short of copies, and how many nodes' keys are yet to be looked at for that.
function operations.beat(usage, tag)
  if call('PUBLISH', P .. epoch, '') == 0 then error('it no longer sends notices to this node') end
  renew()
  call('HSET', USAGE, me, usage)
  local gone = call('ZRANGEBYSCORE', LEASES, '-inf', digits(now - FORGET_MS), 'LIMIT', 0, 1)[1]
  if gone then forget(gone) end
  local since = '(' .. digits(now)
  local new = (call('GET', JOINS) or '') .. ' ' .. call('ZCOUNT', LEASES, since, '+inf')
  local alive = new == tag and {} or call('ZRANGEBYSCORE', LEASES, since, '+inf')
  audit_the_dead()
  return {new, alive, call('ZCARD', SHORT), call('HLEN', AUDITS)}
end

function operations.leave(for_good)
  call('HDEL', EPOCHS, me)
  call('ZADD', LEASES, for_good and 0 or digits(now), me)
  audit(me)
  if for_good then forget(me) end
  return 0
end

-- An operator's. Returns 'alive', or 'more' until it is 'done'.
function operations.forget(node)
  if is_alive(node) then return 'alive' end
  renew()
  call('SADD', FORGOTTEN, node)
  return forget(node) and 'done' or 'more'
end

-- Those nodes, or all.
function operations.members(wanted)
  local found = {}
  for i, node in ipairs(wanted or call('ZRANGE', LEASES, 0, -1)) do
    local address, usage = call('HGET', ADDRESSES, node), call('HGET', USAGE, node)
    local states = {is_alive(node) and 1 or 0, drainers()[node] and 1 or 0}
    found[i] = {node, address or '', usage or '0 0 0', unpack(states)}
  end
  return found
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
