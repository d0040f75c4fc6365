"""The `vllm` command, with a file for torch's rendezvous store, which would listen on every interface.

vLLM's child processes import this file again, which is how they get the patch.
"""

import tempfile

from vllm.utils import network_utils

network_utils.get_distributed_init_method = lambda ip, port: f"file://{tempfile.mkdtemp()}/store"

if __name__ == "__main__":
    from vllm.entrypoints.cli.main import main

    main()
