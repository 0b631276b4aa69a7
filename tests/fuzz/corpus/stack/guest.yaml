%YAML 1.2
---
time: 2h
by: +2d
also: ["cpus=2,mem=1G,dedicated"]
counter: [disk=10G]
numa: 2:1G,2:1G
checkpoint: USR1:2m
steps:
  one: &common {type: script, up: "true", timeout: 1m, on: all, replace: never}
  two:
    <<: *common
    needs: one
  guest: {type: vm, image: debian, disk: 20G, ports: [22], user-data: "caf\u00e9", main: true}
