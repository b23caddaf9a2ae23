"""Runs a command with a file of zeros on a FUSE mount: `python fuse.py FOLDER COMMAND...`. See fuse(4)."""

import ctypes
import errno
import os
import struct
import subprocess
import sys
import threading

_LOOKUP, _FORGET, _GETATTR, _OPEN, _READ, _INIT, _INTERRUPT, _BATCH_FORGET = 1, 2, 3, 14, 15, 26, 36, 42
_REQUEST = struct.Struct("IIQQ16x")


def _attributes(node):
    mode = 0o40755 if node == 1 else 0o100644
    return struct.pack("QQ32x12xII16x4x", node, 1 << 20, mode, 1)


def _answer(opcode, node, body):
    if opcode == _INIT:
        return struct.pack("IIIIHHI40x", 7, 31, 1 << 17, 0, 16, 16, 1 << 17)
    if opcode == _LOOKUP:
        return struct.pack("QQQQ8x", 2, 0, 3600, 3600) + _attributes(2)
    if opcode == _GETATTR:
        return struct.pack("Q8x", 3600) + _attributes(node)
    if opcode == _READ:
        return bytes(struct.unpack_from("16xI", body)[0])
    return bytes(16) if opcode == _OPEN else None


def _serve(device):
    while True:
        request = os.read(device, 1 << 20)
        _, opcode, number, node = _REQUEST.unpack_from(request)
        if opcode not in (_FORGET, _BATCH_FORGET, _INTERRUPT):
            answer = _answer(opcode, node, request[_REQUEST.size :])
            error, answer = (-errno.ENOSYS, b"") if answer is None else (0, answer)
            os.write(device, struct.pack("IiQ", 16 + len(answer), error, number) + answer)


if __name__ == "__main__":
    device = os.open("/dev/fuse", os.O_RDWR)
    options = f"fd={device},rootmode=40000,user_id=0,group_id=0".encode()
    assert ctypes.CDLL(None).mount(b"zeros", os.fsencode(sys.argv[1]), b"fuse", 0, options) == 0
    threading.Thread(target=_serve, args=[device], daemon=True).start()
    os._exit(subprocess.call(sys.argv[2:], env={**os.environ, "VICTIM_FILE": f"{sys.argv[1]}/zeros"}))
