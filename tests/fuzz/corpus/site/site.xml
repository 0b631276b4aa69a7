<site>
  <resource-types names="CPU Memory"/>
  <nodes>
    <node-set numnodes="2"><res type="CPU" amount="400"/><res type="Memory" amount="8192"/></node-set>
    <node-set numnodes="1"><res type="CPU" amount="800"/><res type="GPU" amount="2"/></node-set>
  </nodes>
</site>
