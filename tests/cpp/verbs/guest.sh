# Prepares the guest of tests/testbed/rdma-vm for test_verbs.py, which sources this there.

# rxe2 and rxe3 get a wire of their own, which can be cut while other tests run. down0 has none.
ip -batch - <<'END'
link add veth2 type veth peer name veth3
link add unplugged type veth
address add 198.51.100.1/24 dev veth2
address add 198.51.100.2/24 dev veth3
link set veth2 up
link set veth3 up
END
rdma -b - <<'END'
link add rxe2 type rxe netdev veth2
link add rxe3 type rxe netdev veth3
link add down0 type rxe netdev unplugged
END
for i in 0 1 2 3; do echo 1 >"/proc/sys/net/ipv4/conf/veth$i/accept_local"; done
echo 0 >/proc/sys/net/ipv4/conf/all/accept_local

# Root may lock any amount of memory, unless it gives this capability up.
obeying_memlock() { setpriv --bounding-set -ipc_lock "$@"; }

# step NAME COMMAND...: `report` will print its output and exit status.
step() {
  local name=$1 start=$SECONDS
  shift
  "$@" >"/tmp/$name.step" 2>&1
  echo "=== $name ended with $? after $((SECONDS - start)) s" >>"/tmp/$name.step"
}

report() {
  wait
  cat /tmp/*.step
}
