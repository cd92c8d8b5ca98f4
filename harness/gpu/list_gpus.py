"""A program that prints the GPUs as JSON, so that its caller need not load CUDA's driver."""

import ctypes
import json


def main() -> None:
    driver, count, gpus = ctypes.CDLL("libcuda.so.1"), ctypes.c_int(), []
    if driver.cuInit(0) == 0:
        driver.cuDeviceGetCount(ctypes.byref(count))
    for index in range(count.value):
        name, uuid = ctypes.create_string_buffer(256), ctypes.create_string_buffer(16)
        driver.cuDeviceGetName(name, len(name), index)
        driver.cuDeviceGetUuid(uuid, index)
        gpus.append({"name": name.value.decode(errors="replace"), "uuid": uuid.raw.hex()})
    print(json.dumps(gpus))


if __name__ == "__main__":
    main()
