# Brings up a PostgreSQL of its own, loads it, runs a client against it and takes it all down.
#
#   sublet apply examples/postgres/stack.yaml --wait && sublet logs ID --step bench
#
# It needs PostgreSQL's programs on the PATH (on Debian: PATH=$(pg_config --bindir):$PATH), and an
# account other than root, which PostgreSQL refuses.
name: postgres
time: 10m
steps:
  folder:
    type: script
    up: echo "path=$(mktemp -d)" >> "$SUBLET_OUTPUT"
    down: [rm, -r, "${folder.path}"]
    yields: {path: str}

  cluster:
    type: script
    needs: [folder]
    up: [initdb, --auth=trust, --no-sync, "${folder.path}/data"]

  db:
    type: command
    needs: [cluster]
    # It listens only on a socket in its own folder.
    run: [postgres, -D, "${folder.path}/data", -k, "${folder.path}", -c, listen_addresses=]
    ready: {command: [pg_isready, -h, "${folder.path}", -d, postgres]}
    timeout: 1m

  load:
    type: script
    needs: [db]
    up: pgbench --initialize --host "$SUBLET_FOLDER_PATH" postgres

  bench:
    type: command
    needs: [load]
    run: pgbench --transactions 200 --host "$SUBLET_FOLDER_PATH" postgres
    main: true
