"""Adds to a counter in an SQLite database, and prints a line for each commit.

    counter.py DATABASE STOP_FILE     until that file exists
    counter.py DATABASE               once, and then sleeps where it would commit
"""

import os
import signal
import sqlite3
import sys
import time


def main(path: str, stop_file: str | None = None) -> None:
    database = sqlite3.connect(path, timeout=600, isolation_level=None)
    while not (stop_file and os.path.exists(stop_file)):
        database.execute("BEGIN IMMEDIATE")
        ((count,),) = database.execute("SELECT count FROM counter").fetchall()
        database.execute("UPDATE counter SET count = ?", (count + 1,))
        if not stop_file:
            print("holding", flush=True)
            signal.pause()
        database.execute("COMMIT")
        print(count + 1, flush=True)
        time.sleep(0.3)


if __name__ == "__main__":
    main(*sys.argv[1:])
