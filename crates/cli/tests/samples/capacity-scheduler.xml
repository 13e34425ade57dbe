<configuration>
  <property><name>yarn.scheduler.capacity.root.queues</name><value>physics,default</value></property>
  <property><name>yarn.scheduler.capacity.root.physics.capacity</name><value>70</value></property>
  <property><name>yarn.scheduler.capacity.root.physics.maximum-capacity</name><value>90</value></property>
  <property><name>yarn.scheduler.capacity.root.physics.user-limit-factor</name><value>2</value></property>
  <property><name>yarn.scheduler.capacity.root.physics.acl_submit_applications</name><value>jane physics</value></property>
  <property><name>yarn.scheduler.capacity.root.default.capacity</name><value>30</value></property>
  <property><name>yarn.scheduler.capacity.queue-mappings</name><value>u:jane:physics,g:staff:default</value></property>
</configuration>
