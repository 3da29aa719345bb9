-- Applies one Change of ledger.py to a tenant's budgets. The arithmetic is that of rates.Bucket.
-- Returns three strings: the streams that fill its limit, and the seconds until its request and
-- token rates have room. If the change asks for room and any of them is above 0, nothing is taken.
local leases, rates = KEYS[1], KEYS[2]
local change, lease_seconds = cjson.decode(ARGV[1]), tonumber(ARGV[2])
local time = redis.call("TIME") -- One clock, whatever the routers' own say.
local now = time[1] + time[2] / 1e6
local stored = redis.call("HMGET", rates, "at", "requests", "tokens")

local function bucket(spent_then, amount, limit)
  if limit == 0 then return 0, 0 end
  local elapsed = math.max(0, now - (tonumber(stored[1]) or now))
  local spent = math.max(0, (tonumber(spent_then) or 0) - elapsed * limit / 60)
  local wait = amount > 0 and math.max(0, spent + math.min(amount, limit) - limit) * 60 / limit or 0
  return math.max(0, spent + amount), wait
end

local requests, request_wait = bucket(stored[2], change.requests, change.requests_per_minute)
local tokens, token_wait = bucket(stored[3], change.tokens, change.tokens_per_minute)
redis.call("ZREMRANGEBYSCORE", leases, "-inf", now)
if change.requests > 0 then
  local streams = redis.call("ZCARD", leases)
  if change.max_streams == 0 or streams < change.max_streams then streams = 0 end
  if streams + request_wait + token_wait > 0 then
    return { tostring(streams), tostring(request_wait), tostring(token_wait) }
  end
end

for _, lease in ipairs(change.release) do redis.call("ZREM", leases, lease) end
for _, lease in ipairs(change.hold) do redis.call("ZADD", leases, now + lease_seconds, lease) end
redis.call("HSET", rates, "at", now, "requests", requests, "tokens", tokens)
redis.call("EXPIRE", leases, lease_seconds)
-- A debt is kept until it has drained.
local minutes = tokens / math.max(1, change.tokens_per_minute)
redis.call("EXPIRE", rates, math.ceil(60 * math.max(1, minutes)))
return { "0", "0", "0" }
