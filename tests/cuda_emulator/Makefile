# Builds the stand-in libraries in $(BUILD), under the names that NVIDIA's have. run.sh calls this.

CXXFLAGS := -std=c++20 -O2 -fPIC -Wall -Wextra -Werror
DRIVER := $(BUILD)/lib/libcuda.so.1
LIBRARIES := $(DRIVER) $(BUILD)/lib/libcublasLt.so.12 $(BUILD)/lib/libnccl.so.2 $(BUILD)/toolkit/lib/libnvrtc.so.12

# A loader of CUDA's libraries unloads those that it only looked at, and the emulator's state must survive that.
define link
mkdir -p $(@D)
$(CXX) -shared -Wl,-soname,$(@F) -Wl,-z,nodelete -o $@ $^
ln -sf $(@F) $(basename $@)
endef

$(BUILD)/built: $(LIBRARIES)
	cp -R include $(BUILD)/toolkit/
	mkdir -p $(BUILD)/kernels
	touch $@

$(DRIVER): $(addprefix $(BUILD)/,devices.o kernels.o memory.o settings.o streams.o threads.o)
	$(link)

$(BUILD)/lib/libcublasLt.so.12: $(BUILD)/cublaslt.o $(DRIVER)
	$(link)

$(BUILD)/lib/libnccl.so.2: $(BUILD)/nccl.o $(DRIVER)
	$(link)

$(BUILD)/toolkit/lib/libnvrtc.so.12: $(BUILD)/nvrtc.o $(DRIVER)
	$(link)

$(BUILD)/self_test: $(BUILD)/self_test.o $(LIBRARIES)
	$(CXX) -o $@ $^

# A real model's products are most of the emulator's work.
$(BUILD)/cublaslt.o: CXXFLAGS += -march=native -fopenmp-simd
$(BUILD)/self_test.o: CXXFLAGS += -O0

$(BUILD)/%.o: %.cpp
	$(CXX) $(CXXFLAGS) -c -o $@ $<
