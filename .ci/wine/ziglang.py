"""Stands for Zig under Wine, which lacks the file locks that zig.exe needs.

It hands its arguments to .ci/windows, which runs Linux's build of Zig on them.
"""

import sys
import time
import uuid
from pathlib import Path

call = Path(uuid.uuid4().hex)
call.write_text("\0".join(each.replace("Z:", "").replace("\\", "/") for each in sys.argv[1:]))
call.rename(call.with_suffix(".arguments"))
while not (call.with_suffix(".done").exists() or call.with_suffix(".failed").exists()):
    time.sleep(0.2)
sys.exit(call.with_suffix(".failed").exists())
