.PHONY: test-zoo

test-zoo: $(DEV) ## check every listed torchvision and timm model; downloads one ResNet's weights
	$(BIN)/pytest tests/integrations/sweep_zoo.py $(ARGS)
