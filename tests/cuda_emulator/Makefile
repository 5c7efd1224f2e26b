# Builds the stand-in libraries in $(BUILD), under the names that NVIDIA's have. run.sh calls this.

# A fault jumps from one stack to another, which a fortified `siglongjmp` would take for a mistake.
CXXFLAGS := -std=c++20 -O2 -fPIC -Wall -Wextra -Werror -U_FORTIFY_SOURCE
DRIVER := $(BUILD)/lib/libcuda.so.1
LIBRARIES := $(DRIVER) $(BUILD)/lib/libcublasLt.so.12 $(BUILD)/lib/libnccl.so.2 $(BUILD)/toolkit/lib/libnvrtc.so.12
SELF_TEST := $(patsubst %.cpp,$(BUILD)/%.o,$(wildcard self_test*.cpp))

# A loader of CUDA's libraries unloads those that it only looked at, and the emulator's state must survive that.
define link
mkdir -p $(@D)
$(CXX) -shared -Wl,-Bsymbolic-functions -Wl,-soname,$(@F) -Wl,-z,nodelete -o $@ $^
ln -sf $(@F) $(basename $@)
endef

$(BUILD)/built: $(LIBRARIES)
	cp -R include $(BUILD)/toolkit/
	mkdir -p $(BUILD)/kernels
	touch $@

$(DRIVER): $(addprefix $(BUILD)/,async_copies.o devices.o kernels.o memory.o settings.o streams.o tensor_cores.o threads.o)
	$(link)

$(BUILD)/lib/libcublasLt.so.12: $(BUILD)/cublaslt.o $(BUILD)/matmul.o $(DRIVER)
	$(link)

$(BUILD)/lib/libnccl.so.2: $(BUILD)/nccl.o $(DRIVER)
	$(link)

$(BUILD)/toolkit/lib/libnvrtc.so.12: $(addprefix $(BUILD)/,host_source.o inline_ptx.o nvrtc.o source_text.o) $(DRIVER)
	$(link)

$(BUILD)/self_test: $(SELF_TEST) $(LIBRARIES)
	$(CXX) -o $@ $^

# A real model's products are most of the emulator's work.
$(BUILD)/matmul.o $(BUILD)/tensor_cores.o: CXXFLAGS += -O3 -march=native -ffp-contract=fast -fno-trapping-math
$(SELF_TEST): CXXFLAGS += -O0

$(BUILD)/%.o: %.cpp
	$(CXX) $(CXXFLAGS) -c -o $@ $<
