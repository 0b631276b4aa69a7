name: bench
at: 2031-01-05 14:00
time: 1.5h
cpus: 4
mem: 8G
dedicated: true
label: {room: north}
max-price: 12.50
on-failure: keep
steps:
  data: &script
    type: script
    ahead: 20m
    up: ./fetch.sh && echo "path=$PWD/data" >> "$SUBLET_OUTPUT"
    down: rm -r data
    yields: {path: str}
    retries: 2
  db:
    type: command
    needs: [data]
    run: [postgres, -D, "${data.path}"]
    ready: {tcp: 5432}
  load:
    type: command
    needs:
      - db
    run: |
      pgbench -T 3600
    cpus: 2
    main: true
