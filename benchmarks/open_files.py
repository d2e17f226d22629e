"""Thousands of connections need more files than the usual soft limit of 1,024."""

import resource


def raise_open_files_limit():
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
