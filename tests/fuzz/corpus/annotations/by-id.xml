<?xml version="1.0"?>
<lease-annotations>
  <lease-annotation id="1"><deadline time="+20:00:00"/></lease-annotation>
  <lease-annotation id="2">
    <start><exact time="+01:00:00"/></start>
    <software><disk-image id="base.img" size="1024"/></software>
    <extra><attr name="project" value="vision"/><attr name="dedicated" value="true"/></extra>
  </lease-annotation>
</lease-annotations>
