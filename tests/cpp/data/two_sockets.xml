<?xml version="1.0" encoding="UTF-8"?>
<!DOCTYPE topology SYSTEM "hwloc2.dtd">
<topology version="2.0">
  <object type="Machine" os_index="0" cpuset="0x3" complete_cpuset="0x3" allowed_cpuset="0x3" nodeset="0x1" complete_nodeset="0x1" allowed_nodeset="0x1">
    <object type="NUMANode" os_index="0" cpuset="0x3" complete_cpuset="0x3" nodeset="0x1" complete_nodeset="0x1"/>
    <object type="Package" os_index="0" cpuset="0x1" complete_cpuset="0x1" nodeset="0x1" complete_nodeset="0x1">
      <object type="PU" os_index="0" cpuset="0x1" complete_cpuset="0x1" nodeset="0x1" complete_nodeset="0x1"/>
      <object type="PCIDev" pci_busid="0000:01:00.0" pci_type="0207 [15b3:101b] [15b3:0007] 00">
        <object type="OSDev" name="eth0" osdev_type="2"/>
        <object type="OSDev" name="mlx5_0" osdev_type="3">
          <info name="Port1State" value="4"/>
        </object>
      </object>
    </object>
    <object type="Package" os_index="1" cpuset="0x2" complete_cpuset="0x2" nodeset="0x1" complete_nodeset="0x1">
      <object type="PU" os_index="1" cpuset="0x2" complete_cpuset="0x2" nodeset="0x1" complete_nodeset="0x1"/>
      <object type="PCIDev" pci_busid="0000:81:00.0" pci_type="0207 [15b3:101b] [15b3:0007] 00">
        <object type="OSDev" name="eth1" osdev_type="2"/>
        <object type="OSDev" name="mlx5_1" osdev_type="3">
          <info name="Port1State" value="1"/>
        </object>
      </object>
      <object type="PCIDev" pci_busid="0000:82:00.0" pci_type="0302 [10de:2330] [10de:16c1] a1"/>
    </object>
  </object>
</topology>
