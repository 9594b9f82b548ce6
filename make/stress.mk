# Linux only, and outside CI. SEED=n draws other widths, delays, victims and moments.
.PHONY: stress test-hosts

stress: $(DEV) ## a million exchanges, kills and stops, and awkward machines; needs user namespaces
	STRESS=full SEED=$(SEED) $(BIN)/pytest -s --timeout=1000 \
		tests/ops/test_addresses.py tests/stress/test_endurance.py tests/stress/test_signals.py tests/stress/check_machines.py \
		tests/stress/test_stored_moments.py tests/stress/test_tool_orders.py

test-hosts: $(DEV) ## two hosts in network namespaces of their own; needs root
	$(BIN)/pytest tests/stress/check_hosts.py
