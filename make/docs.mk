.PHONY: reference

reference: $(DEV) ## write docs/reference.md from the code, for the names in docs/api.md
	$(BIN)/python -m tests.support.reference
