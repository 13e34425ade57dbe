<allocations>
  <queue name="physics">
    <weight>2.0</weight>
    <minResources>2048 mb, 1 vcores</minResources>
    <maxResources>50% cpu, 60% memory</maxResources>
    <queue name="hep"><maxRunningApps>5</maxRunningApps></queue>
  </queue>
  <queuePlacementPolicy><rule name="specified"/><rule name="default"/></queuePlacementPolicy>
</allocations>
