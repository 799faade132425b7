"""Run this file in place of `torchrun`, to keep its store on loopback. It imports only torch, as `torchrun` does."""

import socket
import sys

from torch.distributed import TCPStore, run


def store_on_loopback():
    """Open a store on 127.0.0.1. By itself, torch would listen on every interface."""
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        port = listener.getsockname()[1]
        return TCPStore("127.0.0.1", port, is_master=True, multi_tenant=True, master_listen_fd=listener.detach())


if __name__ == "__main__":  # torchrun shares a store of its own process
    store = store_on_loopback()
    run.main(["--master-addr=127.0.0.1", f"--master-port={store.port}", *sys.argv[1:]])
