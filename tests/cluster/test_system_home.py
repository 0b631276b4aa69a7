"""Root's shared server without SUBLET_HOME, on a machine whose /var/lib is a folder of the test's."""

from contextlib import closing

from tests import needs
from tests.clusters import free_port
from tests.pools import AS_NOBODY, Pool, until

WITH_VAR_LIB = ("unshare", "--mount", "sh", "-c", 'mount --bind "$0" /var/lib && exec "$@"')


def test_it_serves_every_account_from_the_home_that_the_units_use():
    needs.root()
    needs.program("mount", "mount")
    needs.program("setpriv", "util-linux")
    with closing(Pool()) as pool:
        (var_lib := pool.folder / "lib").mkdir()
        system_file, socket = pool.folder / "client.toml", var_lib / "sublet/sublet.sock"
        pool.environment |= {
            "SUBLET_HOME": "",
            "SUBLET_SYSTEM_SETTINGS": str(system_file),
            "XDG_STATE_HOME": str(pool.folder / "state"),
        }

        # The second time, it is the system-wide settings that name the home.
        for options in (("--listen", f"127.0.0.1:{free_port()}"), ()):
            pool.prefix = [*WITH_VAR_LIB, var_lib]
            server = pool.spawn("server", "run", "--no-agent", *options)
            until(lambda: socket.exists() and system_file.exists())
            assert pool.json("config")["server"]["shared"] is True
            pool.prefix += AS_NOBODY
            status = pool.json("server", "status")
            server.terminate()

            assert (status["home"], status["user"], status["is_admin"]) == (
                "/var/lib/sublet",
                "nobody",
                False,
            )
            assert server.wait(30) == 0
