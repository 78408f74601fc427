-- Makes every request differ, and judges every answer. bench/load.py gives the arguments.

local threads = {}

function setup(thread)
  table.insert(threads, thread)
end

local pieces, serial_slots, host_slots = {}, {}, {}
local serial, hosts, starts, holds

function init(args)
  local template = assert(io.open(args[1], "rb")):read("*a")
  serial, hosts, starts, holds = tonumber(args[2]), tonumber(args[3]), args[4], args[5]
  failures, first_failure = 0, ""

  local slots = {[args[6]] = serial_slots, [args[7]] = host_slots}
  local from = 1
  for at, name, after in template:gmatch("()(~%l+~+)()") do
    table.insert(pieces, template:sub(from, at - 1))
    table.insert(pieces, name)
    table.insert(assert(slots[name]), #pieces)
    from = after
  end
  table.insert(pieces, template:sub(from))
end

function request()
  serial = serial + 1
  for _, slot in ipairs(serial_slots) do pieces[slot] = ("%012.0f"):format(serial) end
  for _, slot in ipairs(host_slots) do pieces[slot] = ("%04d"):format(serial % hosts) end
  return table.concat(pieces)
end

function response(status, _, body)
  body = body or ""
  -- The mark is near the end, so look there first.
  local found = body:find(holds, -1000, true) or body:find(holds, 1, true)
  if status ~= 200 or body:sub(1, #starts) ~= starts or not found then
    if failures == 0 then first_failure = status .. " " .. body:sub(1, 400) end
    failures = failures + 1
  end
end

function done(summary)
  local errors = summary.errors
  print(("\nsummary: %d %d %d %s"):format(
    summary.requests,
    threads[1]:get("failures"),
    errors.connect + errors.read + errors.write + errors.timeout,
    threads[1]:get("first_failure")
  ))
end
