"""`python node.py scheduler|worker ...` is Dask's command, in a process that cannot leave loopback."""

import sys


def refuse_other_hosts(event, arguments):
    """Unless it is told every host, Dask aims a socket at a public address to learn its own."""
    is_addressed = event in ("socket.connect", "socket.bind", "socket.sendto") and isinstance(arguments[1], tuple)
    if is_addressed and arguments[1][0] != "127.0.0.1" and arguments[1][:2] != ("::1", 0):
        raise RuntimeError(f"{event} to {arguments[1]}")


if __name__ == "__main__":
    sys.addaudithook(refuse_other_hosts)
    if sys.argv.pop(1) == "scheduler":
        from distributed.cli.dask_scheduler import main
    else:
        from distributed.cli.dask_worker import main
    main()
